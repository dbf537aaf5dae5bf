"""Who is speaking: rosters of enrolled people, and the evaluation of speaker models on a corpus."""

from jaxgmm.speakers.answers import Enrolment, Identification, Verification
from jaxgmm.speakers.audio import BadRecording
from jaxgmm.speakers.background import Background
from jaxgmm.speakers.cepstra import features
from jaxgmm.speakers.evaluation import evaluate
from jaxgmm.speakers.metrics import Evaluation
from jaxgmm.speakers.roster import Roster
from jaxgmm.speakers.training import train_background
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
