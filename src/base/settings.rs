//! Builder methods for structs of plain settings.

/// Writes a getter and a `with_` setter for each `Copy` field, both under the field's docs.
/// `as TYPE` lets the setter take anything that converts into the field.
macro_rules! settings {
    ($($(#[$doc:meta])* $field:ident, $setter:ident: $type:ty $(as $input:ty)?;)*) => {$(
        $(#[$doc])*
        pub fn $field(&self) -> $type {
            self.$field
        }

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
