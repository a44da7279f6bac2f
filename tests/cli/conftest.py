import json
import shlex

import pytest

from dtrees.cli.main import main


@pytest.fixture
def run_cli(capsys):
    def run_cli(command):
        capsys.readouterr()
        main(shlex.split(command))
        output = capsys.readouterr()
        return json.loads(output.out) if "--json" in command else output

    return run_cli
