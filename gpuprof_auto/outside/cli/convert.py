"""gpuprof convert"""

from pathlib import Path

import click

from gpuprof_auto.outside.cli.common import GRAPH_CAPTURES, Command, long_work, say
from gpuprof_auto.outside.words import counted


@click.command(cls=Command)
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, readable=False),
    help="Gzipped if it ends in .gz. Default: FILE with the suffix .trace.json.gz.",
)
@click.option("--start", metavar="S", help="A percentage, or microseconds on the file's own clock.")
@click.option("--end", metavar="E", help="Likewise. Events are clipped at both.")
@click.option(
    "--format", "form", type=click.Choice(["object", "array"], case_sensitive=False), default="object"
)
@GRAPH_CAPTURES
def convert(
    file: Path,
    output: Path | None,
    start: str | None,
    end: str | None,
    form: str,
    graph_captures: tuple[Path, ...],
) -> None:
    """Turn an RPD or rocpd file, or an Nsight Systems SQLite export, into a Perfetto trace.

    \b
        gpuprof convert trace.rpd --start 40% --end 60%

    It also clips, or mends, a torch trace.
    """
    with long_work():
        from gpuprof_auto.outside.writer.convert import convert

        written = convert(file, output, start, end, form, graph_captures)
    for note in written.notes:
        say(note)
    say(f"wrote {written.path}: {counted(written.slices, 'slice')}; open it at https://ui.perfetto.dev")
