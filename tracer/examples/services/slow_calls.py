"""A simple service, which logs the calls that take longer than some milliseconds.

sudo tracer --probe './app:*' --service 'python3 slow_calls.py 50'
"""

import json
import sys

limit_ms: float = float(sys.argv[1])
for line in sys.stdin:
    event = json.loads(line)
    if event["kind"] == "exit" and event["duration_ns"] > limit_ms * 1e6:
        # Names come from the traced program, so they are escaped. Stdout is for commands.
        print(f"slow: {event['name']!r} took {event['duration_ns'] / 1e6:.1f} ms", file=sys.stderr)
