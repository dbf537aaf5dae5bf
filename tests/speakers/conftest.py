import pytest
from speakers.synthesis import ENROLLED, RATE, speak, write_corpus

from jaxgmm.speakers import Roster


@pytest.fixture(scope="session")
def enrolled():
    roster = Roster()
    roster.enroll_many({name: [speak(name, 8, 0), speak(name, 8, 1)] for name in ENROLLED}, RATE)
    return roster


@pytest.fixture
def roster(enrolled):
    """A copy that a test may change."""
    return enrolled.select(enrolled.names)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))
