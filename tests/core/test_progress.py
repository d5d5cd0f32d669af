from keras_janus.core import terminal


def test_a_log_gets_a_line_once_work_is_long(capsys, monkeypatch):
    assert list(terminal.track(range(3), "Quick")) == [0, 1, 2]
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(terminal, "_QUIET_SECONDS", -1)
    assert list(terminal.track(range(3), "Long", "frames")) == [0, 1, 2]
    assert capsys.readouterr().err == "Long: 0/3 frames\n"
