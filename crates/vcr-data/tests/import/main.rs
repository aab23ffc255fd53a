//! The importers, on files that `xtask/peers/import_fixtures.py` wrote with the Python libraries.

mod bottom_up;
mod damage;
mod r2c;
mod repeating;
mod tab_vcr;
mod uniter;
mod workspace;
