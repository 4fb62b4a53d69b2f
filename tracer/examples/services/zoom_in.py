"""A runtime service, which records all of a thread's calls once it has called one function.

sudo tracer --probe './app:*' --meter interceptor:default=off --service 'python3 zoom_in.py app._.retry'
"""

import json
import sys


def send(command: str, **fields: object) -> None:
    print(json.dumps({"command": command, **fields}), flush=True)


trigger: str = sys.argv[1]
threads: set[int] = set()
send("meter_flag", on=True, pattern=trigger)
for line in sys.stdin:
    event = json.loads(line)
    if event["kind"] == "enter" and event["name"] == trigger and event["tid"] not in threads:
        threads.add(event["tid"])
        send("meter_flag", on=True, tid=event["tid"])
        send("mark", text=f"zoomed in on thread {event['tid']}")
