"""The measuring script, which is also a whole call with real speech through a bridge's process."""

import json
import subprocess
import sys

import pytest

from tests.support import MULAW, ROOT, decode, recorded_speech, write_wav


def measure(folder, *options):
    command = [sys.executable, ROOT / "scripts/measure_barge_in.py", folder, *options]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def test_the_same_sound_is_spared_as_a_backchannel_and_answered_as_a_word(tmp_path):
    labels = {}
    for folder, text in (("backchannels", "Mm-hmm."), ("interruptions", "No.")):
        (tmp_path / folder).mkdir()
        write_wav(tmp_path / folder / "a.wav", decode(recorded_speech()[:3200], MULAW))
        labels[f"{folder}/a.wav"] = [{"start_s": 0, "end_s": 0.4, "text": text}]
    (tmp_path / "labels.json").write_text(json.dumps(labels), "utf-8-sig")
    table = measure(tmp_path, "--only", "backchannels", "interruptions").stdout
    assert "leave the reply whole, with no answer | 1 of 1" in table
    assert "end the reply and are answered | 1 of 1" in table


@pytest.mark.parametrize(
    ("labels", "why"),
    [
        ({}, "says nothing of lines/a.wav"),
        ({"lines/a.wav": [{"start_s": 0}]}, "lacks 'end_s'"),
    ],
)
def test_a_fault_in_the_labels_is_named(tmp_path, labels, why):
    (tmp_path / "lines").mkdir()
    write_wav(tmp_path / "lines/a.wav", bytes(1600))
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    result = measure(tmp_path)
    assert result.returncode == 1 and why in result.stderr
