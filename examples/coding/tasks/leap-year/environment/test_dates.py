import unittest

from dates import is_leap


class Test(unittest.TestCase):
    def test_is_leap(self):
        self.assertEqual(is_leap(2024), True)
        self.assertEqual(is_leap(1900), False)
