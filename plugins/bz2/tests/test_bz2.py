from importlib.metadata import entry_points

import pytest
import tensorstore_py_bz2

from tensorstore_py.testing import CodecSuite


class TestBz2(CodecSuite):
    @pytest.fixture
    def codec(self):
        return tensorstore_py_bz2.Bz2()


def test_the_entry_point_leads_to_the_plugin():
    assert entry_points(group="tensorstore_py")["bz2"].load() is tensorstore_py_bz2
