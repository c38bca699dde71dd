extends: streaming/e033
description: E033 on the train split alone, validated on held-out regimes
data: {all_runs: false}
