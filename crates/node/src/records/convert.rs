//! Conversion between a record and the value in memory that it stands for.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use uuid::Uuid;

/// The stored form of a value.
pub trait Record {
    /// The form in memory.
    type Value;

    /// The record of `value`.
    fn of(value: &Self::Value) -> Self;

    /// The value that this record stands for.
    fn value(&self) -> Self::Value;
}

/// Declares the record of a struct, or of an enum without data, and its [`Record`] conversions.
/// Both sides must have the same fields or variants, so one that is added in memory does not
/// compile until it has a stored form.
macro_rules! record {
    ($(#[$meta:meta])* $vis:vis struct $name:ident for $value:ty {
        $($(#[$field_meta:meta])* $field:ident: $type:ty,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, PartialEq, serde::Serialize, serde::Deserialize)]
        $vis struct $name {
            $($(#[$field_meta])* pub(crate) $field: $type,)*
        }

        impl $crate::records::Record for $name {
            type Value = $value;

            fn of(value: &$value) -> Self {
                Self { $($field: $crate::records::Record::of(&value.$field),)* }
            }

            fn value(&self) -> $value {
                Self::Value { $($field: $crate::records::Record::value(&self.$field),)* }
            }
        }
    };
    ($(#[$meta:meta])* $vis:vis enum $name:ident for $value:ty { $($variant:ident,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(rename_all = "snake_case")]
        $vis enum $name {
            $($variant,)*
        }

        impl $crate::records::Record for $name {
            type Value = $value;

            fn of(value: &$value) -> Self {
                match value {
                    $(<$value>::$variant => Self::$variant,)*
                }
            }

            fn value(&self) -> $value {
                match self {
                    $(Self::$variant => <$value>::$variant,)*
                }
            }
        }
    };
}
pub(super) use record;

/// Plain values are their own records.
macro_rules! plain {
    ($($type:ty),*) => {$(
        impl Record for $type {
            type Value = Self;

            fn of(value: &Self) -> Self {
                value.clone()
            }

            fn value(&self) -> Self {
                self.clone()
            }
        }
    )*};
}

plain!(bool, u8, u16, u32, u64, String, Duration, Timestamp, Uuid, crate::RuntimeName);
plain!(ortet_history::Point);
plain!(BTreeMap<String, String>, BTreeSet<String>, ortet_net::HeaderRules, serde_json::Value);

impl<R: Record> Record for Option<R> {
    type Value = Option<R::Value>;

    fn of(value: &Self::Value) -> Self {
        value.as_ref().map(R::of)
    }

    fn value(&self) -> Self::Value {
        self.as_ref().map(R::value)
    }
}

impl<R: Record> Record for Vec<R> {
    type Value = Vec<R::Value>;

    fn of(values: &Self::Value) -> Self {
        values.iter().map(R::of).collect()
    }

    fn value(&self) -> Self::Value {
        self.iter().map(R::value).collect()
    }
}
