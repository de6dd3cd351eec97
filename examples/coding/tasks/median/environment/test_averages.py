import unittest

from averages import median


class Test(unittest.TestCase):
    def test_median(self):
        self.assertEqual(median([3, 1, 2]), 2)
