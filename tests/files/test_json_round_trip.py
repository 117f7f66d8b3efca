from hypothesis import given

import tensorspecs as ts
from tensorspecs.testing import specs


@given(specs())
def test_every_kind_comes_back_from_json(spec):
    assert ts.from_json(ts.to_json(spec)) == spec
