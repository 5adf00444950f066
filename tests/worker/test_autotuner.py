"""The choice among libraries, with a clock that says how long each kernel takes."""

from dataclasses import dataclass, field

import pytest
from structlog.testing import capture_logs

from encoderq_worker.backends.cuda.gemm.autotuner import Autotuner
from encoderq_worker.backends.cuda.gemm.base import GemmError, Problem

SMALL, LARGE = (
    Problem(tokens, 64, 64, "float16", "float16", None, False, "identity", False)
    for tokens in (32, 4096)
)


@dataclass
class Kernel:
    #: None if it cannot run.
    microseconds: float | None

    def launch(self, _operands):
        if self.microseconds is None:
            raise GemmError("not supported")


@dataclass
class Library:
    name: str
    times: dict
    version: str = "1"
    is_complete: bool = True
    can_build: bool = True
    prepared: set = field(default_factory=set)

    def prepare(self, problems):
        if problems and not self.can_build:
            raise GemmError("no engine for this GPU")
        self.prepared |= set(problems)
        return 8

    def candidates(self, problem, _operands):
        assert problem in self.prepared
        return list(map(Kernel, self.times[problem]))


def first(**changes):
    return Library("first", {SMALL: [5], LARGE: [90]}, **changes)


def second(**changes):
    return Library("second", {SMALL: [7, 6], LARGE: [None, 95, 80]}, **changes)


@pytest.fixture
def start(tmp_path):
    def started(*libraries, device="H100"):
        """The tuner, each problem's time, and how many problems were timed."""
        timed = []

        def timer(candidates, _operands):
            timed.append(candidates)
            return [each.microseconds for each in candidates]

        tuner = Autotuner(libraries, [SMALL, LARGE], tmp_path, device, timer)
        return tuner, [tuner.kernel(x, None).microseconds for x in (SMALL, LARGE)], len(timed)

    return started


def test_each_bucket_gets_its_fastest_kernel_and_a_later_start_times_nothing(start):
    tuner, times, timed = start(first(), second())
    assert (times, timed) == ([5, 80], 2)
    assert tuner.choices[LARGE] == ("second", 2, {"first": 90, "second": 80})

    libraries = first(), second()
    again, times, timed = start(*libraries)
    assert (times, timed, again.choices) == ([5, 80], 0, tuner.choices)
    assert [library.prepared for library in libraries] == [{SMALL}, {LARGE}]


def test_another_gpu_or_version_or_a_damaged_file_is_timed_again(start, tmp_path):
    start(first(), second())
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[:-1])
    assert start(first(), second())[2] == 2
    assert start(first(), second(), device="L4")[2] == 2
    assert start(first(version="2"), second())[2] == 2


@pytest.mark.parametrize("offers", [[None, 95, None], [95]])
def test_a_remembered_kernel_that_is_gone_is_chosen_anew(start, offers):
    start(first(), second())
    changed = second()
    changed.times[LARGE] = offers
    assert start(first(), changed)[1:] == ([5, 90], 1)


def test_a_library_that_cannot_build_is_left_out_and_named(start):
    with capture_logs() as lines:
        tuner, times, _ = start(first(can_build=False), second())
    assert (tuner.names, times) == (["second"], [6, 80])
    assert [(x["library"], x["why"]) for x in lines] == [("first", "no engine for this GPU")]
    assert start(first(), second())[1] == [5, 80]


def test_the_start_fails_where_nothing_else_could_serve(start):
    with pytest.raises(GemmError, match="no engine for this GPU"):
        start(first(can_build=False), second(is_complete=False))
    with pytest.raises(GemmError, match=r"tokens=32.*not supported\. Try another --matmul"):
        start(Library("only", {SMALL: [None]}))


def test_in_fp8_one_library_runs_every_bucket(tmp_path):
    small, large = (x._replace(in_type="uint8") for x in (SMALL, LARGE))
    other = large._replace(out_width=48)
    libraries = [
        Library("first", {small: [5], large: [90], other: [9]}),
        Library("second", {small: [7, 6], large: [80], other: []}),
    ]
    problems = [small, large, other]
    tuner = Autotuner(
        libraries, problems, tmp_path, "H100", lambda kernels, _: [x.microseconds for x in kernels]
    )
    assert [tuner.kernel(problem, None).microseconds for problem in problems] == [6, 80, 9]
