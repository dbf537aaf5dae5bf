"""Who is speaking: rosters of enrolled people, and the evaluation of speaker models on a corpus."""

from jaxgmm.speakers.answers import Enrolment, Identification, Verification
from jaxgmm.speakers.audio import BadRecording
from jaxgmm.speakers.evaluation import evaluate
from jaxgmm.speakers.evaluation.metrics import Evaluation
from jaxgmm.speakers.frontend.cepstra import features
from jaxgmm.speakers.model.background import Background
from jaxgmm.speakers.model.training import train_background
from jaxgmm.speakers.roster import Roster
from jaxgmm.speakers.work import BadRecordings

__all__ = [
    "Background",
    "BadRecording",
    "BadRecordings",
    "Enrolment",
    "Evaluation",
    "Identification",
    "Roster",
    "Verification",
    "evaluate",
    "features",
    "train_background",
]
