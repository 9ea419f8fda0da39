"""Speed, as ratios to peers in one run. docs/performance.md has the method and the figures."""

from tests.support.offline import stay_offline

stay_offline()
