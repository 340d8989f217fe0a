"""What cupool-replay shows of scopes. CUPOOL_REPLAY names the program."""

# ruff: noqa: PT009

import csv
import io
import os
import re
import subprocess
import unittest

from program_test import HEADER, MIB, PACKERS, PROGRAM, SMALL, Case, Page, run

SCOPED_HEADER = HEADER.replace("\n", ",Scope\n")
SERVER = SCOPED_HEADER + (
    f'1,,allocate,0x1,{10 * MIB},0x0,"/small"\n'
    f'1,,allocate,0x2,{40 * MIB},0x0,"/tenant a/query 17"\n'
    f"1,,allocate,0x3,{MIB},0x0,\n"
    f'1,,allocate,0x4,{70 * MIB},0x0,"/tenant a/query 18"\n'
    f'1,,allocate failure,0x0,{900 * MIB},0x0,"/tenant a/query 17"\n'
    f"1,,free,0x4,{70 * MIB},0x0,\n"
    f"1,,free,0x1,{10 * MIB},0x0,\n"
)


def allocations_in(paths):
    """Each block is larger than the one before, and none is freed."""
    rows = (b'1,,allocate,%#x,%d,0x0,"%s"\n' % (i, 256 * i, path) for i, path in enumerate(paths, 1))
    return SCOPED_HEADER.encode() + b"".join(rows)


def resaved(text, order=range(7), **dialect):
    result = io.StringIO()
    csv.writer(result, **dialect).writerows([row[i] for i in order] for row in csv.reader(io.StringIO(text)))
    return result.getvalue()


class Scopes(Case):
    def outputs(self, text, *flags, status=0):
        """The JSON, the table and the report."""
        table = run("--simulate", "--report", self.report, *flags, "-", text=text)
        self.assertEqual(table.returncode, status, table.stderr)
        return self.replay(*flags, "-", text=text, status=status), table.stdout, Page(self.report)

    def test_every_output_lists_the_scopes_largest_first(self):
        output, table, page = self.outputs(SERVER)
        keys = "path live_peak_bytes allocations failed_allocations unfreed_blocks unfreed_bytes"
        self.assertEqual({" ".join(each) for each in output["scopes"]}, {keys})
        self.assertEqual(
            [list(each.values()) for each in output["scopes"]],
            [
                ["/tenant a", 110 * MIB, 2, 1, 1, 40 * MIB],
                ["/tenant a/query 18", 70 * MIB, 1, 0, 0, 0],
                ["/tenant a/query 17", 40 * MIB, 1, 1, 1, 40 * MIB],
                ["/small", 10 * MIB, 1, 0, 0, 0],
            ],
        )
        self.assertIn(
            "\nLive peak  Allocations  Failures  Unfreed blocks  Unfreed bytes  Scope\n"
            "110.0 MiB            2         1               1      40.00 MiB  /tenant a\n"
            "70.00 MiB            1         0               0            0 B  /tenant a/query 18\n",
            table,
        )
        self.assertIn("/tenant a\n110.0 MiB\n2\n1\n1\n40.00 MiB\n/tenant a/query 18\n70.00 MiB", page.text)
        self.assertNotIn("more scope", table + page.text)

    def test_blocks_and_failing_requests_name_their_scope(self):
        output, table, page = self.outputs(SERVER, "--max-pool-size", "96MiB", status=3)
        self.assertEqual(output["trace"]["worst_failure"]["scope"], "/tenant a/query 17")
        self.assertEqual(output["results"][0]["out_of_memory_scope"], "/tenant a/query 18")
        for text in (table, page.text):
            self.assertIn('asked for 900.0 MiB in scope "/tenant a/query 17"', text)
            self.assertIn('at a request for 70.00 MiB in scope "/tenant a/query 18"', text)
        self.assertIn('40.00 MiB live since line 3 in scope "/tenant a/query 17",', page.text)
        self.assertIn("1.00 MiB live since line 4,", page.text)
        self.assertIn("line 3\nnever\n/tenant a/query 17\n", page.text)

    def test_a_request_outside_any_scope_has_null_for_it(self):
        output = self.replay("-", text=SERVER + f"1,,allocate failure,0x0,{1 << 40},0x0,\n")
        self.assertIsNone(output["trace"]["worst_failure"]["scope"])
        self.assertIsNone(output["results"][0]["out_of_memory_scope"])

    def test_an_empty_scope_column_changes_no_output(self):
        output, table, page = self.outputs(SMALL.replace("\n", ",\n").replace("Stream,", "Stream,Scope"))
        self.assertEqual(output["trace"], self.replay("-")["trace"])
        self.assertNotRegex(f"{output}{table}{page.text}", r"(?i)(?<!\.)scope")

    def test_a_trace_keeps_its_scopes_in_every_form(self):
        text = SERVER + '1,,allocate,0x5,8,0x0,"/a, ""b"" | é\\x3b\\/ / "\n1,,free,0x5,8,0x0,\n'
        expected = self.replay("-", text=text)
        self.assertEqual(expected["scopes"][-1]["path"], '/a, "b" | é;\\/ / ')
        forms = {name: pack(text.encode()) for name, pack in PACKERS.items()}
        forms |= {name: text.encode(name) for name in ("utf-8-sig", "utf-16")}
        for mark in ",;\t|":
            for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
                forms[f"{mark!r} {quoting}"] = resaved(text, delimiter=mark, quoting=quoting)
        forms["blanks"] = resaved(text, order=(2, 3, 4, 5, 6), delimiter=" ")
        forms["first column"] = resaved(text, order=(6, 0, 1, 2, 3, 4, 5))
        forms["no empty last field"] = text.replace(",\n", "\n")
        forms["blank rows"] = text.replace("\n", '\n"","","","","","",""\n')
        forms["no last line ending"] = text[:-1]
        for name, form in forms.items():
            with self.subTest(name):
                output = self.replay("-", text=form)
                self.assertEqual((output["scopes"], output["warnings"]), (expected["scopes"], []))

    def test_a_name_stays_text(self):
        shown = {
            b"/<\\/title><script>alert('&lt')<\\/script>": "/<\\/title><script>alert('&lt')<\\/script>",
            b'/""><img src=x>\\\\': '/"><img src=x>\\\\',
            b"/\\x1b[2J\\x0a\\x00\\x7f": "/\\x1b[2J\\x0a\\x00\\x7f",
            b"/raw \x1b[2J\x07": "/raw \\x1b[2J\\x07",
            b"/\xff\xed\xa0\x80\xc3": "/\\xff\\xed\\xa0\\x80\\xc3",
            b"/\xfe\xed\xa0\x80\xc3": "/\\xfe\\xed\\xa0\\x80\\xc3",
            "/\x9b2J\u202e\u2066é日".encode(): "/\\xc2\\x9b2J\\xe2\\x80\\xae\\xe2\\x81\\xa6é日",
        }
        for written, path in shown.items():
            with self.subTest(path):
                text = allocations_in([written]) + b'1,,allocate failure,0x0,%d,0x0,"%s"\n' % (
                    1 << 50,
                    written,
                )
                output, table, page = self.outputs(text, "--retry-failures", status=3)
                self.assertEqual(output["scopes"][0]["path"], path)
                self.assertEqual(output["trace"]["worst_failure"]["scope"], path)
                self.assertTrue(table.replace("\n", "").isprintable())
                self.assertIn(f"  {path}\n", table)
                self.assertFalse({"script", "img"} & {tag for tag, _ in page.elements})
                self.assertEqual(page.texts.count(path), 2)

    def test_a_long_path_is_whole_in_json_and_elsewhere_loses_its_middle(self):
        for shift in ("", "x", "xx"):
            path = f"/{shift}" + "/".join(["日" * 66] * 100) + f"/query{shift}"
            output, table, page = self.outputs(allocations_in([path.encode()]))
            self.assertEqual(output["scopes"][-1]["path"], path)
            self.assertLess(max(map(len, table.splitlines())), 130)
            self.assertRegex(page.text, f"\n/{shift}日+/?日*\\.\\.\\.日*/?日+/query{shift}\n")

    def test_the_tables_are_bounded_and_account_for_the_rest(self):
        text = allocations_in(b"/q%d" % i for i in range(2000)) + b'1,,allocate failure,0x0,8,0x0,"/late"\n'
        output, table, page = self.outputs(text)
        self.assertEqual(len(output["scopes"]), 2001)
        self.assertLessEqual(len(table.splitlines()), 24)
        self.assertEqual(re.findall(r"/q(\d+)\n", table), [str(i) for i in range(1999, 1987, -1)])
        self.assertIn(
            "And 1,989 more scopes with a live peak of at most 497.0 KiB: "
            "1 with failures, 1,988 with blocks never freed.",
            table,
        )
        self.assertIn("And 1,951 more scopes", page.text)

    def test_a_scope_that_is_no_path_is_shown_as_text(self):
        result = run("--simulate", "-", text=SERVER + '1,,allocate,0x9,8,0x0,"\x1b[2J"\n')
        self.assertEqual(result.returncode, 0)
        self.assertIn(r"/\x1b[2J", result.stdout)

    def test_a_scope_for_each_query_costs_little_memory(self):
        count = 200_000
        trace, listing = self.folder / "server.csv", self.folder / "scopes.json"
        peaks = []
        for field in ("", '"/tenant/query {}"'):
            with trace.open("w") as file:
                file.write(SCOPED_HEADER)
                row = f"1,,allocate,0x1,8,0x0,{field}\n1,,free,0x1,8,0x0,\n"
                file.writelines(row.format(i) for i in range(count))
            with listing.open("w") as file:
                command = [PROGRAM, "--simulate", "--json", "-q", "--report", self.report, trace]
                with subprocess.Popen(command, stdout=file) as process:
                    _, status, usage = os.wait4(process.pid, 0)
            self.assertEqual(status, 0)
            peaks.append(usage.ru_maxrss * 1024)
        self.assertEqual(listing.read_text().count('"path"'), count + 1)
        self.assertLess(peaks[1] - peaks[0], 300 * count)
        self.assertLess(self.report.stat().st_size, 2 * MIB)


if __name__ == "__main__":
    unittest.main()
