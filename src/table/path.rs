//! Columns inside structs.

use arrow_schema::{DataType, FieldRef, Fields};

use crate::array::names::NameIndex;
use crate::array::types::check_nesting;
use crate::array::{DeviceArray, Node};
use crate::column::{is_bare_tensor, record_fields};
use crate::error::{Error, Origin, Result};

/// A column of a table, or a field at any depth inside one.
#[derive(Clone)]
pub(crate) struct Path {
    /// Under its whole name, such as `address.floor`.
    pub(crate) field: FieldRef,
    /// The position of the outermost column.
    pub(crate) column: usize,
    inner: Vec<Step>,
}

/// From a struct to one of its fields.
#[derive(Clone)]
struct Step {
    fields: Fields,
    position: usize,
    /// Whether all the struct's fields are read, so that a later batch may have no others.
    reads_all: bool,
}

impl Path {
    #[inline]
    pub(super) fn new(fields: &Fields, column: usize) -> Self {
        Self { field: fields[column].clone(), column, inner: Vec::new() }
    }

    /// The column called `name`, or else the field that it names as `a.b`.
    pub(crate) fn find(fields: &Fields, index: &NameIndex, name: &str) -> Result<Self> {
        let positions = index.path(fields, name)?;
        let step = |path: Self, &position| path.step(position, false);
        Ok(positions[1..].iter().fold(Self::new(fields, positions[0]), step))
    }

    /// The column's position, unless this is a field inside it.
    pub(super) fn outermost(&self) -> Option<usize> {
        self.inner.is_empty().then_some(self.column)
    }

    /// One field of this struct.
    fn step(mut self, position: usize, reads_all: bool) -> Self {
        let fields = self.field.data_type().clone();
        let DataType::Struct(fields) = fields else { unreachable!("it is a struct") };
        let name = format!("{}.{}", self.field.name(), fields[position].name());
        self.field = fields[position].as_ref().clone().with_name(name).into();
        self.inner.push(Step { fields, position, reads_all });
        self
    }

    /// This path, which starts among columns that `outer` has chosen, from where that starts.
    pub(super) fn after(self, outer: &Self) -> Self {
        Self { column: outer.column, inner: [&outer.inner[..], &self.inner].concat(), ..self }
    }

    /// Adds this column to `all`, or for a struct each of its fields in turn.
    #[inline]
    pub(crate) fn spread(self, all: &mut Vec<Self>) -> Result<()> {
        // A tensor that has lost its type would spread its shape among its values.
        let fields = record_fields(&self.field).filter(|_| !is_bare_tensor(self.field.data_type()));
        let Some(count) = fields.map(|fields| fields.len()) else {
            all.push(self);
            return Ok(());
        };
        check_nesting(self.inner.len() + 1)?;
        (0..count).try_for_each(|position| self.clone().step(position, true).spread(all))
    }

    /// This field's array, from the outermost column's in `origin`. `parents` are the structs around the array
    /// that may have nulls, and get those on the way to the field.
    #[inline]
    pub(crate) fn follow(
        &self,
        (mut array, mut parents): (DeviceArray, Vec<Node>),
        origin: Origin,
    ) -> Result<(DeviceArray, Vec<Node>)> {
        for step in &self.inner {
            if array.field().data_type().is_null() {
                break;
            }
            let ((index, field), node) = (step.find(array.field(), origin)?, array.node());
            parents.extend(node.may_have_nulls().then(|| node.with_fields(Vec::new())));
            array = DeviceArray::new(field.clone(), array.device(), node.field(index));
        }
        Ok((array, parents))
    }
}

impl Step {
    /// The field in `origin`, whose `parent` struct may list its fields in another order.
    fn find<'a>(&self, parent: &'a FieldRef, origin: Origin) -> Result<(usize, &'a FieldRef)> {
        let name = self.fields[self.position].name();
        let found = match parent.data_type() {
            DataType::Struct(own) if !self.reads_all || own.len() == self.fields.len() => {
                let usual = own.get(self.position).filter(|field| field.name() == name);
                usual.map(|field| (self.position, field)).or_else(|| own.find(name))
            }
            _ => None,
        };
        found.ok_or_else(|| {
            let first = DataType::Struct(self.fields.clone());
            Error::changed_type(parent.name(), origin, parent.data_type(), &first)
        })
    }
}
