"""What the docs of released versions show, pinned: names, flags, scripts, routes, messages and stored files.

A failure here means that somebody's program or file has stopped working. Fix tprank, and leave the test as it is.

The suite stands outside the package, as a user does. It imports `tprank` and none of its modules, and no other test's
helpers, so it survives any refactoring, and passes when copied into a checkout of the release:

    pytest --confcutdir tests/release tests/release

Only additions are allowed for: a reply may gain fields, and a command flags. Wording, speed and sampled tokens are not
pinned. Greedy tokens are, and numbers within `harness.TOLERANCE`.

A later release adds to the suite, and changes nothing that is here:

- Its new names, flags and fields get new tests. The tables of `messages.py` stay those of 0.1.0.
- Its files get a folder, `stored/VERSION`, which `test_stored.py` finds by itself. Put each batch job's input and
  `arguments.json` in `stored/VERSION/batch/JOB`, and have that release write the rest with `record.py`.
  Two releases had the version 0.1.0, so the second's folder has its commit too.
- A model that it needs is a new function in `checkpoints.py`. Stored outputs name the present ones by their bytes.
"""

import pytest

pytest.register_assert_rewrite(f"{__name__}.harness")
