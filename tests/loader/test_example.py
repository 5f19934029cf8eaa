import re
import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "resumable_training.py"


def test_training_example_learns_and_does_not_train_twice(torch, tmp_path, capsys):
    main = runpy.run_path(str(EXAMPLE))["main"]
    main(tmp_path)
    *epochs, accuracy = capsys.readouterr().out.splitlines()
    assert [line[:22] for line in epochs] == [f"epoch {n}: 1,800 records" for n in range(3)]
    assert int(re.search(r"\d+", accuracy)[0]) > 80
    main(tmp_path)
    assert capsys.readouterr().out.splitlines() == [accuracy]
