import pytest

from tests.support.trial import Trial


@pytest.fixture(scope="session")
def trial(tmp_path_factory):
    return Trial(tmp_path_factory.mktemp("trial"), "--mutual")


@pytest.fixture(scope="session")
def tls_node(start_lasting_node, trial):
    return start_lasting_node(config=trial.config(etcd=False))
