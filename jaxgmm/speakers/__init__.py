"""Who is speaking: rosters of enrolled people, the turns of a conversation, and evaluation on a corpus."""

from jaxgmm.speakers.answers import Enrolment, Identification, Turn, Verification
from jaxgmm.speakers.audio import BadRecording
from jaxgmm.speakers.backend.background import Background
from jaxgmm.speakers.backend.training import train_background
from jaxgmm.speakers.diarization.rttm import to_rttm
from jaxgmm.speakers.diarization.turns import diarize
from jaxgmm.speakers.embedders import Embedder, embedder, register_embedder
from jaxgmm.speakers.evaluation import evaluate
from jaxgmm.speakers.evaluation.metrics import Evaluation
from jaxgmm.speakers.evaluation.trials import write_trials
from jaxgmm.speakers.features.classic import features
from jaxgmm.speakers.roster import Roster
from jaxgmm.speakers.work import BadRecordings

__all__ = [
    "Background",
    "BadRecording",
    "BadRecordings",
    "Embedder",
    "Enrolment",
    "Evaluation",
    "Identification",
    "Roster",
    "Turn",
    "Verification",
    "diarize",
    "embedder",
    "evaluate",
    "features",
    "register_embedder",
    "to_rttm",
    "train_background",
    "write_trials",
]
