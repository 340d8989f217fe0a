"""Runs cupool-replay as a user does. CUPOOL_REPLAY names the program."""

# These use unittest, so that the C++ tests need no Python package.
# ruff: noqa: PT009, PT027

import gzip
import json
import lzma
import os
import re
import subprocess
import sys
import tempfile
import time
import unittest
from html.parser import HTMLParser
from pathlib import Path

PROGRAM = os.environ["CUPOOL_REPLAY"]
TRACES = Path(__file__).resolve().parents[2] / "benchmarks" / "traces"
GPT2 = TRACES / "gpt2-train.csv.xz"
MIB = 1 << 20
HEADER = "Thread,Time,Action,Pointer,Size,Stream\n"
SMALL = HEADER + (
    f"1,10:00:00.0,allocate,0x1,{40 * MIB},0x0\n"
    f"2,10:00:01.0,allocate,0x2,{70 * MIB},0x77\n"
    "2,10:00:01.5,allocate,0x3,100,0x2\n"
    "2,10:00:01.6,allocate,0x4,200,0xffffffffffffffff\n"
    f"1,10:00:02.0,free,0x2,{70 * MIB},0x0\n"
    "1,10:00:02.5,free,0x4,200,0xffffffffffffffff\n"
    f"1,10:00:03.0,free,0x1,{40 * MIB},0x0\n"
)
SMALL_PEAK = 110 * MIB + 300


def zstd_frame(data):
    """One stored block of at most 128 KiB: Python has no zstd before 3.14."""
    return b"\x28\xb5\x2f\xfd\x00\x38" + (len(data) << 3 | 1).to_bytes(3, "little") + data


PACKERS = {"gzip": gzip.compress, "xz": lzma.compress, "zstd": zstd_frame}


def run(*arguments, text=SMALL, **settings):
    command = [PROGRAM, *map(str, arguments)]
    data = text.encode() if isinstance(text, str) else text
    result = subprocess.run(command, input=data, capture_output=True, timeout=120, check=False, **settings)
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    return result


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements = []
        self.texts = []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = "\n".join(self.texts)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def of_class(self, tag, name):
        return [found for kind, found in self.elements if (kind, found.get("class")) == (tag, name)]


class Case(unittest.TestCase):
    driver = ("--simulate",)

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.report = self.folder / "report.html"

    def replay(self, *arguments, status=0, **settings):
        result = run(*self.driver, "--json", *arguments, **settings)
        self.assertEqual(result.returncode, status, result.stderr)
        return json.loads(result.stdout)

    def cupool(self, *arguments, **settings):
        return self.replay(*arguments, **settings)["results"][0]


class EitherDriver:
    def test_both_allocators_replay_every_kind_of_stream_and_pool(self):
        for kind in ("device", "pinned", "managed"):
            with self.subTest(kind):
                results = self.replay("--pool", kind, "-")["results"]
                self.assertEqual([each["allocator"] for each in results], ["cupool", "cudaMallocAsync"])
                for each in results:
                    self.assertEqual((each["events"], each["live_peak_bytes"]), (7, SMALL_PEAK))
                    self.assertTrue(SMALL_PEAK <= each["reserved_peak_bytes"] < 3 * SMALL_PEAK, each)

    def test_the_cache_saves_driver_calls_unless_it_is_switched_off(self):
        trace = TRACES / "llama-generate.csv.xz"
        cached, baseline = self.replay(trace)["results"]
        self.assertGreaterEqual(baseline["driver_calls"], 50423)
        self.assertLess(cached["driver_calls"], baseline["driver_calls"] / 10)
        self.assertGreater(self.cupool("--no-cache", trace)["driver_calls"], 50000)

    def test_pages_fit_each_trace_in_little_more_than_its_live_peak(self):
        for trace in sorted(TRACES.glob("*.csv.xz")):
            with self.subTest(trace.name):
                free = self.cupool("--backing", "pages", trace)
                limit = free["live_peak_bytes"] * 103 // 100
                self.assertLessEqual(free["reserved_peak_bytes"], free["live_peak_bytes"] * 106 // 100)
                limited = self.cupool("--backing", "pages", "--max-pool-size", limit, trace)
                margin = 96 << 20
                self.assertLessEqual(limited["reserved_peak_bytes"], limit + margin)

    def test_the_backing_comes_from_the_flag_or_the_environment_and_leaves_the_baseline_alone(self):
        usual = self.replay("-")
        self.assertEqual(usual["pool"]["backing"], "driver_pool")
        paged = {"env": os.environ | {"CUPOOL_BACKING": "pages"}}
        self.assertEqual(self.replay("--backing", "driver_pool", "-", **paged)["pool"], usual["pool"])
        self.assertEqual(self.replay("--shareable", "-", **paged)["pool"]["backing"], "driver_pool")
        output = self.replay("--report", self.report, "-", **paged)
        self.assertEqual(output["pool"]["backing"], "pages")
        self.assertIn("device, on pages", Page(self.report).text)
        self.assertIn("70.00 MiB live since line 3", Page(self.report).text)
        own, baseline = (each["reserved_peak_bytes"] for each in output["results"])
        self.assertEqual((own, baseline), (112 * MIB, usual["results"][1]["reserved_peak_bytes"]))

    def test_a_backing_that_cannot_be_had_is_bad_usage(self):
        for flags in (["page"], ["pages", "--no-cache"], ["pages", "--pool", "pinned"]):
            result = run(*self.driver, "--backing", *flags, "-")
            self.assertEqual(result.returncode, 2)
            self.assertIn("--backing", result.stderr)

    def test_a_limit_that_is_too_low_names_the_line_and_shows_that_moment(self):
        limit = ("--max-pool-size", "96MiB", "--report", self.report, "-")
        for each in self.replay(*limit, status=3)["results"]:
            self.assertEqual((each["fitted"], each["out_of_memory_line"]), (False, 3))
            self.assertEqual(each["live_peak_bytes"], 40 * MIB)
        self.assertIn("Largest blocks when memory ran out", Page(self.report).texts)

    def test_overflow_takes_what_a_limit_leaves_out(self):
        flags = ("--max-pool-size", "96MiB", "--report", self.report, "-")
        output = self.replay("--overflow-size", "64MiB", *flags)
        own, baseline = output["results"]
        self.assertEqual(
            (output["pool"]["backing"], own["fitted"], baseline["fitted"]), ("pages", True, False)
        )
        self.assertEqual(
            output["overflow"], {"size": 64 * MIB, "allocations": 3, "host_peak_bytes": 14 * MIB + 512}
        )
        self.assertLessEqual(own["reserved_peak_bytes"], 96 * MIB)
        self.assertIn("3 allocations overflowed, with at most 14.00 MiB on the host", Page(self.report).text)
        self.replay("--overflow-size", "8MiB", *flags, status=3)
        refused = run(*self.driver, "--overflow-size", "1G", "--backing", "plain", "-")
        self.assertEqual((refused.returncode, "--overflow-size" in refused.stderr), (2, True))

    def test_a_limit_that_is_enough_fits(self):
        self.assertLessEqual(self.cupool("--max-pool-size", "0.25GiB", "-")["reserved_peak_bytes"], 256 * MIB)

    def test_the_initial_size_is_reserved(self):
        for each in self.replay("--initial-pool-size", "512M", "-")["results"]:
            self.assertGreaterEqual(each["reserved_peak_bytes"], 512 * MIB)

    def test_a_release_threshold_sends_memory_back(self):
        text = HEADER + f"1,,allocate,0x1,{16 * MIB},0\n1,,free,0x1,{16 * MIB},0\n" * 50
        self.assertLess(self.cupool("-", text=text)["driver_calls"], 50)
        self.assertGreaterEqual(self.cupool("--release-threshold", "0", "-", text=text)["driver_calls"], 50)

    def test_a_failed_request_is_reported_and_can_be_retried(self):
        text = SMALL + f"1,10:00:04,allocate failure,(nil),{1 << 50},0x0\n"
        worst = self.replay("-", text=text)["trace"]["worst_failure"]
        self.assertEqual(worst, {"line": 9, "requested_bytes": 1 << 50, "live_bytes": 100})
        self.assertEqual(self.cupool("--retry-failures", "-", text=text, status=3)["out_of_memory_line"], 9)

    def test_the_report_has_the_chart_the_map_and_the_largest_blocks(self):
        self.replay("--report", self.report, "-")
        page = Page(self.report)
        for series in ("live", "cached", "reserved"):
            self.assertTrue(page.of_class("path", series), series)
        self.assertIn("70.00 MiB live since line 3", page.text)
        self.assertIn("4 blocks live after line 5", page.text)
        self.assertIn(
            "1\n70.00 MiB\n63.6%\n0x77\n2\nline 3, 1.000 s\nline 6, 2.000 s\n2\n40.00 MiB", page.text
        )


class Simulated(EitherDriver, Case):
    def test_every_output_says_that_it_is_simulated(self):
        self.assertIs(self.replay("-")["simulated"], True)
        self.assertIn("Driver: simulated", run("--simulate", "--report", self.report, "-").stdout)
        self.assertIn("Driver: simulated", Page(self.report).text)

    def test_the_table_has_a_row_for_each_allocator(self):
        table = run("--simulate", GPT2).stdout
        self.assertRegex(table, r"Allocator .*time +Live peak +Reserved peak .* Driver calls")
        self.assertRegex(table, r"\ncupool .* 11.66 GiB .* yes\ncudaMallocAsync .* 11.66 GiB .* yes\n")

    def test_a_limit_that_the_driver_ignores_is_pointed_out(self):
        table = run("--simulate", "--pool", "managed", "--max-pool-size", "96M", "-").stdout
        self.assertIn("cudaMallocAsync passed the limit", table)

    def test_a_pinned_pool_can_hold_a_large_trace(self):
        self.assertGreater(self.cupool("--pool", "pinned", GPT2)["reserved_peak_bytes"], 11943 * MIB)

    def test_the_report_does_not_change_the_figures(self):
        results = [self.cupool(*flags, GPT2) | {"seconds": 0} for flags in ([], ["--report", self.report])]
        self.assertEqual(*results)

    def test_a_file_and_standard_input_give_one_result(self):
        path = self.folder / "a trace.csv"
        path.write_text(SMALL)
        results = [self.cupool(source) | {"seconds": 0} for source in (path, "-")]
        self.assertEqual(*results)

    def test_compressed_input_is_read_from_a_file_or_a_pipe_with_no_other_program(self):
        expected = self.replay("-")["trace"]
        path = self.folder / "trace"
        data = SMALL.encode()
        for name, pack in PACKERS.items():
            for form, packed in (
                ("whole", pack(data)),
                ("joined", pack(data[:100]) + pack(data[100:])),
                ("UTF-16", pack(SMALL.encode("utf-16"))),
            ):
                path.write_bytes(packed)
                for source in (path, "-"):
                    with self.subTest(name, form=form, source=source):
                        output = self.replay(source, text=packed, env={"PATH": ""})
                        self.assertEqual(
                            (output["trace"] | {"file": "-"}, output["warnings"]), (expected, [])
                        )

    def test_damaged_compressed_input_never_passes_for_whole(self):
        data = (HEADER + "1,,allocate,0x1,8,0x55e0\n1,,free,0x1,8,0x55e0\n" * 2000).encode()
        wrong_checksum = bytearray(gzip.compress(data))
        wrong_checksum[-8] ^= 1
        cases = {name: (pack(data) * 2)[:-10] for name, pack in PACKERS.items()}
        cases |= {"checksum": wrong_checksum, "rows after gzip": gzip.compress(data) + data}
        for name, packed in cases.items():
            with self.subTest(name):
                output = self.replay("-", text=packed)
                self.assertEqual((output["trace"]["cut_short"], output["trace"]["streams"]), (True, 1))
                self.assertIn("compressed data is cut short or damaged", output["warnings"][0])

    def test_where_compressed_data_ends_early_a_doubtful_last_row_is_left_out(self):
        packed = gzip.compress(
            b"Action,Pointer,Size\nallocate,0x1,8\nallocate,0x2,1048576\n", compresslevel=0
        )
        trace = self.replay("-", text=packed[: packed.index(b"576")])["trace"]
        self.assertEqual((trace["events"], trace["live_peak_bytes"], trace["cut_short"]), (1, 8, True))

    def test_each_spelling_of_a_flag_gives_one_result(self):
        for arguments in (
            ["--max-pool-size", "1GiB", "-"],
            ["--max-pool-size=1073741824", "--", "-"],
            ["-", "--max=1g", "--sim", "-q"],
            ["--max-pool-size", "2G", "--max-pool-size", "1024 M", "--json", "-"],
        ):
            with self.subTest(arguments):
                self.assertEqual(self.replay(*arguments)["pool"]["max_pool_size"], 1024 * MIB)

    def test_the_json_keeps_its_keys_their_order_and_their_types(self):
        def shape(members):
            return " ".join(f"{key}:{type(value).__name__}" for key, value in members.items())

        output = self.replay("-", text=SMALL + "1,,allocate failure,0x0,8,0x0\n")
        parts = (
            output,
            output["trace"],
            output["trace"]["worst_failure"],
            output["pool"],
            output["results"][0],
        )
        self.assertEqual(
            [shape(part) for part in parts],
            [
                "version:int simulated:bool gpu:NoneType trace:dict pool:dict results:list warnings:list",
                (
                    "file:str events:int allocations:int threads:int streams:int live_peak_bytes:int "
                    "unmatched_frees:int unfreed_blocks:int unfreed_bytes:int failed_allocations:int "
                    "worst_failure:dict cut_short:bool"
                ),
                "line:int requested_bytes:int live_bytes:int",
                (
                    "kind:str initial_pool_size:int max_pool_size:NoneType release_threshold:NoneType "
                    "cache:bool shareable:bool backing:str"
                ),
                (
                    "allocator:str fitted:bool out_of_memory_line:NoneType events:int seconds:float "
                    "warm_seconds:NoneType live_peak_bytes:int reserved_peak_bytes:int driver_calls:int"
                ),
            ],
        )

    def test_a_file_name_that_is_not_utf_8_gives_valid_output(self):
        path = self.folder / os.fsdecode(b"\xc3\xa9 \xff \xc2\x85 \xed\xa0\x80 \xf4\x90\x80\x80")
        path.write_text(SMALL)
        output = self.replay("--report", self.report, path)
        self.assertEqual(output["trace"]["file"], f"{self.folder}/é ? ?? ??? ????")
        self.assertIn("Memory of é ? ?? ??? ????", Page(self.report).texts)

    def test_frees_without_an_allocation_are_counted_in_every_output(self):
        text = SMALL + "1,10:00:04,free,0x9,8,0x0\n"
        self.assertEqual(self.replay("-", text=text)["trace"]["unmatched_frees"], 1)
        result = run("--simulate", "--report", self.report, "-", text=text)
        self.assertIn("first on line 9", result.stderr)
        for output in (result.stdout, Page(self.report).text):
            self.assertIn("1 free without an allocation", output)

    def test_a_trace_with_no_events_gives_a_report(self):
        self.assertEqual(self.cupool("--report", self.report, "-", text=HEADER)["events"], 0)
        self.assertIn("0 events", Page(self.report).text)

    def test_text_from_the_trace_stays_text(self):
        markup = "</title></svg><script>alert('&lt;')</script><img src=x>"
        path = self.folder / '"><b>\\.csv'
        path.write_bytes(
            f"{markup}\x1b\n{HEADER}{markup},,allocate,0x1,8,0x2\n".encode() + b"\xff,,allocate,0x2,8,0\n"
        )
        self.assertEqual(self.replay("--report", self.report, path)["trace"]["file"], str(path))
        page = Page(self.report)
        self.assertFalse({"script", "img"} & {tag for tag, _ in page.elements})
        for text in (markup + "?", markup, "default of thread " + markup, "Memory of " + path.name):
            self.assertIn(text, page.texts)

    def test_the_report_is_one_small_file_however_many_blocks_live(self):
        rows = (f"1,,allocate,{i + 1:#x},{256 * (i % 97 + 1)},0\n" for i in range(100_000))
        self.replay("--report", self.report, "-", text=HEADER + "".join(rows))
        self.assertLess(self.report.stat().st_size, 2 * MIB)
        self.assertNotRegex(self.report.read_text(), r"src=|href=|url\(|@import|<script|\bnan\b|\binf\b")

    def test_the_report_never_replaces_the_trace(self):
        self.report.write_text(SMALL)
        self.assertEqual(run("--simulate", "--report", self.report, self.report).returncode, 2)
        self.assertEqual(self.report.read_text(), SMALL)

    def test_the_traced_programs_variables_do_not_affect_the_replay(self):
        path = self.folder / "job.csv"
        path.write_text(SMALL)
        variables = os.environ | {"CUPOOL_TRACE": str(path), "CUPOOL_CACHE": "0"}
        self.assertEqual(self.cupool(GPT2, env=variables)["driver_calls"], self.cupool(GPT2)["driver_calls"])
        self.assertEqual(list(self.folder.iterdir()), [path])
        self.assertEqual(path.read_text(), SMALL)

    def test_an_endless_line_is_refused_before_it_ends(self):
        with subprocess.Popen(
            [PROGRAM, "--simulate", "-"], stdin=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0
        ) as process:
            with self.assertRaises(BrokenPipeError):
                for _ in range(16):
                    process.stdin.write(b"x" * MIB)
            self.assertIn(b"standard input:1: the line is longer than 4096 bytes", process.stderr.read())

    def test_slow_input_shows_progress(self):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        rows = "1,,allocate,0x1,8,0\n1,,free,0x1,8,0\n" * 20_000
        with subprocess.Popen([PROGRAM, "--simulate", "-"], text=True, **pipes) as process:
            process.stdin.write(HEADER + rows)
            time.sleep(1.1)
            self.assertIn("reading: 65,536 events", process.communicate(rows)[1])

    def test_mistakes_get_a_message_and_a_status(self):
        for arguments, status, message in (
            ([], 2, "name a trace"),
            (["-", "b"], 2, "one trace at a time"),
            (["--fast", "-"], 2, 'unknown option "--fast"'),
            (["-", "--report"], 2, "FILE missing"),
            (["--report=", "--json", "-"], 2, "needs a value"),
            (["--s", "-"], 2, 'unknown option "--s"'),
            (["--no-cache=false", "-"], 2, "no-cache"),
            (["--max-pool-size", "-1", "-"], 2, "expected a size"),
            (["--max-pool-size", "1.5", "-"], 2, "expected a size"),
            (["--pool", "texture", "-"], 2, "expected device, pinned or managed"),
            (["--initial-pool-size", "2G", "--max-pool-size", "1G", "-"], 2, "is above"),
            (["--pool", "managed", "--shareable", "-"], 1, "managed"),
            ([self.folder / "absent.csv"], 1, "absent.csv: cannot open it"),
            (["--report", self.folder / "absent" / "r.html", "-"], 1, "cannot write"),
        ):
            with self.subTest(arguments):
                result = run("--simulate", *arguments)
                self.assertEqual((result.returncode, result.stdout), (status, ""))
                self.assertIn(message, result.stderr)

    def test_with_no_gpu_it_points_to_the_simulation(self):
        result = run("-", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
        self.assertEqual(result.returncode, 1)
        self.assertIn("--simulate", result.stderr)

    def test_the_help_and_the_manual_name_the_same_flags(self):
        manual = (TRACES.parents[1] / "docs" / "tracing.md").read_text()
        flags = [set(re.findall(r"--[a-z][a-z-]+", text)) for text in (run("--help").stdout, manual)]
        self.assertIn("--simulate", flags[0])
        self.assertEqual(*flags)


class Stored(Case):
    def test_a_trace_of_release_1_0_is_read_whole(self):
        answer = self.replay(Path(__file__).with_name("cupool-1.0.csv"))
        expected = {
            "events": 14,
            "allocations": 7,
            "threads": 2,
            "streams": 5,
            "live_peak_bytes": 12 * MIB + 1000,
            "unmatched_frees": 0,
            "unfreed_blocks": 0,
            "failed_allocations": 1,
            "cut_short": False,
        }
        self.assertEqual({key: answer["trace"][key] for key in expected}, expected)
        self.assertEqual((answer["version"], answer["warnings"]), (1, []))
        self.assertTrue(answer["results"][0]["fitted"])


class OnGpu(EitherDriver, Case):
    driver = ()

    def test_the_figures_are_the_gpus(self):
        output = self.replay("-")
        self.assertIs(output["simulated"], False)
        self.assertTrue(output["gpu"])
        for each in output["results"]:
            self.assertGreater(each["warm_seconds"], 0)

    def test_the_simulation_predicts_the_reserved_peak(self):
        for trace in sorted(TRACES.glob("*.csv.xz")):
            with self.subTest(trace.name):
                real, simulated = (self.cupool(*flags, trace) for flags in ([], ["--simulate"]))
                self.assertAlmostEqual(
                    simulated["reserved_peak_bytes"] / real["reserved_peak_bytes"], 1, delta=0.05
                )


if __name__ == "__main__":
    if sys.argv[1:] == ["OnGpu"] and "--simulate needs no GPU" in run("-").stderr:
        print("skipped: no GPU")
        sys.exit(4)
    unittest.main()
