"""The traces of --record-graphs, compressed into the folder in which every command looks for such traces."""

import shutil

from isal import igzip

from gpuprof_auto.outside.files import appear_by_rename, make_private
from gpuprof_auto.outside.runs.processes import Process
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.records import GraphsRecorded


def publish_graph_captures(run: RunDirectory, processes: list[Process]) -> None:
    for process in processes:
        for record in process.every(GraphsRecorded):
            if (source := process.folder.graph_capture(record.number).trace).is_file():
                run.graph_captures.mkdir(mode=0o700, exist_ok=True)
                name = f"graphs-{process.folder.pid}-{record.number:04}-rank{record.rank}.json.gz"
                with appear_by_rename(run.graph_captures / name) as temporary, source.open("rb") as plain:
                    with igzip.open(temporary, "wb", 1) as packed:  # type: ignore[no-untyped-call]
                        shutil.copyfileobj(plain, packed)
                    make_private(temporary)
                source.unlink()
