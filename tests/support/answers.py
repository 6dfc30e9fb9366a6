"""What the commands would say, without the time that it takes to start them."""

from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.graphs.library import GraphLibrary
from gpuprof_auto.outside.history.coverage import select_period
from gpuprof_auto.outside.limits.answer import Given
from gpuprof_auto.outside.ranks.compare import judge_ranks
from gpuprof_auto.outside.report.build import build_report
from gpuprof_auto.outside.requests.answer import describe_requests
from gpuprof_auto.outside.requests.served import read_served


def report_of(*paths, graph_capture=None, **given):
    sources = Sources(paths, GraphLibrary([graph_capture] if graph_capture else []))
    report = build_report(select_period(sources), Given(**given))[0]
    sources.graphs.check_given()
    return report


def ranks_of(*paths):
    return judge_ranks(Sources(paths))


def sentence_of(report, kind):
    (finding,) = (one for one in report.findings if one.kind == kind)
    return f"{finding.sentence} {finding.next_step}"


def decode_bytes(run):
    """A CPU has no peaks, so a GPU is named."""
    (limit,) = (one for one in report_of(run.directory, device="H200").limits if one.stage == "decode")
    return limit.bytes


def requests_of(*paths, most=1000):
    return describe_requests(read_served(sources := Sources(paths)), sources, most)


def unnamed_share_of_startup(run):
    startup = run.json("report")["startup"]
    unnamed_ms = sum(part["duration_ms"] for part in startup["parts"] if part["name"] == "(unnamed)")
    return unnamed_ms / startup["total_ms"]
