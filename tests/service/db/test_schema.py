from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from offramp_service.base.errors import BadSetting
from offramp_service.base.settings import Settings
from offramp_service.db.database import Database
from offramp_service.db.schema import metadata


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    url = None
    if request.param == "postgresql":
        (url,) = request.getfixturevalue("postgres").new_database().values()
    with closing(Database.open(Settings(data_dir=tmp_path, database_url=url))) as database:
        database.migrate()
        yield database


def test_the_migrations_give_the_schema_that_the_code_uses(database):
    def ours(name, kind, _):
        return kind != "table" or name in metadata.tables

    with database.read() as tx:
        context = MigrationContext.configure(tx.connection, opts={"include_name": ours})
        assert compare_metadata(context, metadata) == []


def test_a_schema_from_the_future_is_refused(database):
    with database.write() as tx:
        tx.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(BadSetting, match="newer Offramp"):
        database.migrate()
