//! Accessors for structs with private fields.

/// Writes a getter and a `with_` setter for each `Copy` field, both under the field's docs.
/// `as TYPE` lets the setter take anything that converts into the field.
macro_rules! settings {
    ($($(#[$doc:meta])* $field:ident, $setter:ident: $type:ty $(as $input:ty)?;)*) => {$(
        getters! { $(#[$doc])* $field: $type; }
        settings!(@setter $(#[$doc])* $field, $setter, $($input,)? $type);
    )*};
    (@setter $(#[$doc:meta])* $field:ident, $setter:ident, $input:ty $(, $type:ty)?) => {
        $(#[$doc])*
        #[must_use]
        pub fn $setter(mut self, $field: $input) -> Self {
            self.$field = $field.into();
            self
        }
    };
}

/// Writes a getter for each field, under the field's docs. It returns a copy, or after `ref` a borrow.
macro_rules! getters {
    ($(#[$doc:meta])* ref $field:ident: $type:ty; $($rest:tt)*) => {
        $(#[$doc])*
        pub fn $field(&self) -> $type {
            &self.$field
        }
        getters! { $($rest)* }
    };
    ($(#[$doc:meta])* $field:ident: $type:ty; $($rest:tt)*) => {
        $(#[$doc])*
        pub fn $field(&self) -> $type {
            self.$field
        }
        getters! { $($rest)* }
    };
    () => {};
}
