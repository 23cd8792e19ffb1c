"""These change /etc and /opt, so only scripts/test-systemd may run them: it undoes that."""

from pathlib import Path

assert Path("build/overlays").is_mount() or Path("/run/softroce").is_dir(), __doc__
