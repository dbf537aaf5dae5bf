"""Who is speaking: rosters of enrolled people, the turns of a conversation, and evaluation on a corpus."""

from jaxgmm.speakers.answers import Enrolment, Identification, Turn, Verification
from jaxgmm.speakers.audio import BadRecording
from jaxgmm.speakers.evaluation import evaluate
from jaxgmm.speakers.evaluation.metrics import Evaluation
from jaxgmm.speakers.evaluation.trials import write_trials
from jaxgmm.speakers.frontend.cepstra import features
from jaxgmm.speakers.model.background import Background
from jaxgmm.speakers.model.training import train_background
from jaxgmm.speakers.roster import Roster
from jaxgmm.speakers.rttm import to_rttm
from jaxgmm.speakers.turns import diarize
from jaxgmm.speakers.work import BadRecordings

__all__ = [
    "Background",
    "BadRecording",
    "BadRecordings",
    "Enrolment",
    "Evaluation",
    "Identification",
    "Roster",
    "Turn",
    "Verification",
    "diarize",
    "evaluate",
    "features",
    "to_rttm",
    "train_background",
    "write_trials",
]
