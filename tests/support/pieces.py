"""Where each process cut its captures."""

import json


def pieces_by_process(run):
    journals = (path.read_text().splitlines() for path in run.directory.glob("processes/*/journal.jsonl"))
    written = ([json.loads(line) for line in lines if "PieceWritten" in line] for lines in journals)
    return [[[step["number"] for step in p["steps"]] for p in pieces] for pieces in written if pieces]
