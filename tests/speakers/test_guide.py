import re
from pathlib import Path

import scipy.signal
from speakers.synthesis import encode, speak, write_wav

GUIDE = Path(__file__).parents[2] / "docs" / "speakers.md"


def test_the_example_runs(tmp_path, monkeypatch, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    write_wav(tmp_path / "people/alice/a.wav", speak("ann", 8))
    encode(tmp_path / "call.m4a", speak("bob", 3, 10), "aac", 44_100)
    exec(example, {"samples": scipy.signal.resample_poly(speak("bob", 8), 441, 160)})
    assert capsys.readouterr().out.startswith("bob ")
