import unittest

import quantized


def row(suite, name, us, peer_us=None, status="ok"):
    times = {"us": us, "untuned_us": 2 * us, "peer": {"us": peer_us}}
    return {"suite": suite, "name": name, "status": status, "kernel": "halo"} | times


class QuantizedTest(unittest.TestCase):
    def test_a_mean_leaves_out_wrong_rows_and_those_with_no_peer(self):
        rows = [row("bf16", name, 80.0) for name in "abc"]
        rows += [row("fp8", "a", 10.0, 30.0), row("fp8", "b", 40.0)]
        rows += [row("fp8", "c", 1.0, 99.0, "wrong")]
        self.assertIn(
            "| fp8 | 4.00 (2 of 3) | 3.00 (1 of 3) | 4.00 (2 of 3) | 1.50 (1 of 3) |",
            quantized.markdown(rows),
        )

    def test_the_peer_gets_a_value_for_each_axis(self):
        layer = quantized.read_layers()["video_vae_384"]
        self.assertEqual(layer["input"], [1, 384, 5, 60, 104])
        self.assertEqual(layer["weight"], [384, 384, 3, 3, 3])
        self.assertEqual(layer["stride"], [1, 1, 1])
