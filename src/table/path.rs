//! Columns inside structs.

use arrow_schema::{DataType, FieldRef, Fields};

use crate::array::inner::inner_field;
use crate::array::names::NameIndex;
use crate::array::types::{check_nesting, item, struct_fields};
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
    /// Whether a struct that lacks the field gives nulls.
    is_optional: bool,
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
        Self { field: fields[column].clone(), column, inner: Vec::new(), is_optional: false }
    }

    /// The column called `name`, or else the field that it names as `a.b`.
    pub(crate) fn find(fields: &Fields, index: &NameIndex, name: &str) -> Result<Self> {
        let positions = index.path(fields, name)?;
        let step = |path: Self, &position| path.step(position, false);
        Ok(positions[1..].iter().fold(Self::new(fields, positions[0]), step))
    }

    pub(crate) fn optional(self, is_optional: bool) -> Self {
        Self { is_optional, ..self }
    }

    /// The column's position, unless this is a field inside it.
    pub(super) fn outermost(&self) -> Option<usize> {
        self.inner.is_empty().then_some(self.column)
    }

    /// One field of this struct, or of these lists of structs.
    fn step(mut self, position: usize, reads_all: bool) -> Self {
        let fields = struct_fields(self.field.data_type()).expect("it has structs").clone();
        let name = format!("{}.{}", self.field.name(), fields[position].name());
        let own = match self.field.data_type() {
            DataType::Struct(_) => fields[position].as_ref().clone(),
            _ => inner_field(&self.field, position),
        };
        self.field = own.with_name(name).into();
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
            // A chunk of nulls or of empty lists may have Arrow's null type in place of the structs.
            let levels = std::iter::successors(Some(array.field()), |it| item(it.data_type()));
            if levels.last().is_some_and(|it| it.data_type().is_null()) {
                break;
            }
            let (index, field) = match step.find(array.field(), self.is_optional, origin)? {
                Some(found) => found,
                None => {
                    return Ok((DeviceArray::nulls(self.field.name(), array.len()), Vec::new()));
                }
            };
            if !matches!(array.field().data_type(), DataType::Struct(_)) {
                array = array.inner(index)?;
                continue;
            }
            let node = array.node();
            parents.extend(node.may_have_nulls().then(|| node.with_fields(Vec::new())));
            array = DeviceArray::new(field.clone(), array.device(), node.field(index));
        }
        Ok((array, parents))
    }
}

impl Step {
    /// The field in `origin`, whose `parent` struct may list its fields in another order.
    fn find<'a>(
        &self,
        parent: &'a FieldRef,
        is_optional: bool,
        origin: Origin,
    ) -> Result<Option<(usize, &'a FieldRef)>> {
        let name = self.fields[self.position].name();
        let own = struct_fields(parent.data_type());
        let own =
            own.filter(|own| !self.reads_all || is_optional || own.len() == self.fields.len());
        let found = own.and_then(|own| {
            let usual = own.get(self.position).filter(|field| field.name() == name);
            usual.map(|field| (self.position, field)).or_else(|| own.find(name))
        });
        if is_optional && own.is_some() {
            return Ok(found);
        }
        found.map(Some).ok_or_else(|| {
            let first = DataType::Struct(self.fields.clone());
            Error::changed_type(parent.name(), origin, parent.data_type(), &first)
        })
    }
}
