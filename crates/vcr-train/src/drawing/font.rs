//! The font of charts and pictures. It is built in, since a cluster's nodes may have none.

use std::sync::Once;

use plotters::style::{FontDesc, FontFamily, FontStyle, register_font};

pub fn font(size: u32) -> FontDesc<'static> {
    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| {
        let registered = register_font("sans-serif", FontStyle::Normal, dejavu::sans::regular());
        assert!(registered.is_ok(), "the built-in font is well formed");
    });
    FontDesc::new(FontFamily::SansSerif, size.into(), FontStyle::Normal)
}
