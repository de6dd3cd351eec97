import unittest

from batches import chunks


class Test(unittest.TestCase):
    def test_chunks(self):
        self.assertEqual(chunks([1, 2, 3], 2), [[1, 2], [3]])
        self.assertEqual(chunks([], 3), [])
        self.assertEqual(chunks([1, 2, 3, 4], 2), [[1, 2], [3, 4]])
        self.assertEqual(chunks([1], 5), [[1]])
