//! The rows of a parquet file. Each column is read by itself, so that a fault can name it.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, Once};

use parquet::data_type::ByteArray;
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, RowGroupReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::{ReaderIter, TreeBuilder};
use parquet::schema::types::{SchemaDescriptor, Type};
use serde_json::Value;

use super::Row;
use crate::files::open;
use crate::{Problem, Result};

/// A value keeps its whole page in memory, so few are read ahead.
const ROWS_AT_ONCE: usize = 8;

pub fn read(path: &Path, mut take: impl FnMut(Row) -> Result<()>) -> Result<()> {
    let damaged = |cause| {
        Problem::new(
            path,
            format!("is cut off, damaged or no parquet file ({cause}); copy or download it again"),
        )
    };
    let file = open(path)?;
    let file = guarded(|| SerializedFileReader::new(file)).map_err(damaged)?;
    let (columns, mut number) = (file.metadata().file_metadata().schema().get_fields(), 0);
    for group in 0..file.num_row_groups() {
        let group = guarded(|| file.get_row_group(group)).map_err(damaged)?;
        let mut readers = Vec::new();
        for column in columns {
            let fault = |cause| damaged(cause).on_row(number + 1).in_field(column.name());
            readers.push(guarded(|| column_reader(&*group, column)).map_err(fault)?);
        }
        for _ in 0..if columns.is_empty() { 0 } else { group.metadata().num_rows() } {
            number += 1;
            let mut row = Row { number, ..Row::default() };
            for (column, reader) in columns.iter().zip(&mut readers) {
                let fault = |cause| damaged(cause).on_row(number).in_field(column.name());
                let cells = guarded(|| reader.next().transpose()).map_err(fault)?;
                for (name, cell) in cells.into_iter().flat_map(|cells| cells.into_columns()) {
                    let value =
                        to_json(&cell, &mut |bytes| row.binaries.push((name.clone(), bytes)));
                    row.fields.insert(name, value);
                }
            }
            take(row)?;
        }
    }
    Ok(())
}

fn column_reader(
    group: &dyn RowGroupReader,
    column: &Arc<Type>,
) -> Result<ReaderIter, ParquetError> {
    let alone = Type::group_type_builder("schema").with_fields(vec![column.clone()]).build()?;
    let schema = Arc::new(SchemaDescriptor::new(Arc::new(alone)));
    TreeBuilder::new().with_batch_size(ROWS_AT_ONCE).as_iter(schema, group)
}

/// Binary values go to `keep`. NaN, which pandas has for a gap, becomes null.
fn to_json(cell: &Field, keep: &mut dyn FnMut(ByteArray)) -> Value {
    match cell {
        Field::Null | Field::MapInternal(_) => Value::Null,
        Field::Bool(value) => (*value).into(),
        Field::Byte(number) => (*number).into(),
        Field::Short(number) => (*number).into(),
        Field::Int(number) | Field::Date(number) | Field::TimeMillis(number) => (*number).into(),
        Field::Long(number)
        | Field::TimeMicros(number)
        | Field::TimestampMillis(number)
        | Field::TimestampMicros(number) => (*number).into(),
        Field::UByte(number) => (*number).into(),
        Field::UShort(number) => (*number).into(),
        Field::UInt(number) => (*number).into(),
        Field::ULong(number) => (*number).into(),
        Field::Float16(number) => number.to_f32().into(),
        Field::Float(number) => (*number).into(),
        Field::Double(number) => (*number).into(),
        Field::Decimal(_) => Value::Null,
        Field::Str(text) => text.as_str().into(),
        Field::Bytes(bytes) => {
            keep(bytes.clone());
            Value::Null
        }
        Field::Group(fields) => {
            fields.get_column_iter().map(|(name, field)| (name, to_json(field, keep))).collect()
        }
        Field::ListInternal(list) => {
            list.elements().iter().map(|item| to_json(item, keep)).collect()
        }
    }
}

/// The library panics on some damaged files. That becomes an error, and prints nothing.
fn guarded<T>(read: impl FnOnce() -> Result<T, ParquetError>) -> Result<T, String> {
    thread_local!(static IS_GUARDED: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !IS_GUARDED.get() {
                earlier(panic);
            }
        }));
    });
    IS_GUARDED.set(true);
    let outcome = catch_unwind(AssertUnwindSafe(read));
    IS_GUARDED.set(false);
    outcome.map_err(|_| "its values cannot be decoded")?.map_err(|error| error.to_string())
}
