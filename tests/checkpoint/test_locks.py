import errno
import fcntl

from colo_plugin.checkpoint.locks import locked


def test_a_file_system_may_refuse_locks_with_any_error(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.EINVAL, "no locks here")

    monkeypatch.setattr(fcntl, "flock", flock)
    with locked(tmp_path / "lock") as lock:
        assert not lock.make_exclusive()
