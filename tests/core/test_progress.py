from keras_janus.core import progress


def test_a_log_gets_a_line_once_work_is_long(capsys, monkeypatch):
    assert list(progress.track(range(3), "Quick")) == [0, 1, 2]
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    assert list(progress.track(range(3), "Long", "frames")) == [0, 1, 2]
    assert capsys.readouterr().err == "Long: 0/3 frames\n"
