"""What `launch` and `run_script` agree on, about waiting for processes and about whose failure counts."""

import re

STARTUP_SECONDS = 120  # importing torch is not the reader's time
GRACE_SECONDS = 2  # after a failure, for the other ranks to reach theirs

# What the survivors say when another rank has gone.
ECHO = re.compile(r"Connection (closed|reset) by peer|Broken pipe|ncclRemoteError")
