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
        "workload": {"dtype": "f16"},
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
