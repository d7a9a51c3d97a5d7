import unittest
from xml.etree import ElementTree

import report


def row(name, us, peer_us, status="ok"):
    return {
        "suite": "net",
        "name": name,
        "pass": "fwd",
        "part": "",
        "device": "NVIDIA H100",
        "status": status,
        "kernel": "halo",
        "us": us,
        "peer_us": peer_us,
        "untuned_us": us * 1.1,
        "gbps": 1500.0,
        "tflops": 100.0,
        "workload": {"dtype": "f16", "layers": [{}]},
    }


RESULTS = {
    "peer": "PyTorch",
    "command": "kiln bench",
    "rows": [row("a|<b>", 10.0, 80.0), row("slow", 10.0, 5.0), row("bad", 1.0, 99.0, "wrong")],
}


class ReportTest(unittest.TestCase):
    def test_a_wrong_row_counts_for_no_speedup(self):
        self.assertIn(
            "| net | fwd | 2 of 3 | 2.00 | 0.50 | slow fwd | 1.10 |", report.summary(RESULTS)
        )

    def test_a_row_has_its_floor_and_an_escaped_name(self):
        self.assertIn(
            r"| net/a\|\<b> fwd | 5.00 | 80.00 | 10.00 | 8.00 | halo |", report.markdown(RESULTS)
        )

    def test_the_chart_is_well_formed_and_shows_each_ratio(self):
        words = [element.text for element in ElementTree.fromstring(report.chart(RESULTS))]
        self.assertLessEqual({"net/a|<b> fwd", "8.00", "0.50"}, set(words))
        self.assertNotIn("99.00", words)

    def test_a_pair_shows_its_parts_and_its_best_fused_time(self):
        parts = {"first": 6.0, "second": 7.0, "unfused": 12.0, "mma": 11.0, "halo": 9.0, "": 10.0}
        rows = [
            row("pair", us, 20.0)
            | {"part": part, "workload": {"layers": [{}, {}]}}
            | {"kernel": "any/fused" if part in ("mma", "halo") else "any"}
            for part, us in parts.items()
        ]
        self.assertIn(
            "| net/pair fwd | 20.00 | 6.00 | 7.00 | 12.00 | 9.00 | 10.00 | 2.00 |",
            report.pairs({"rows": rows}),
        )
