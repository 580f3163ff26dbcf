//! The web page, whose files are part of the binary. They hold no secret, so they need no key.

use axum::http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY};
use axum::routing::get;

use crate::routes::Router;

/// Only the page's own files may run, nothing may be loaded from elsewhere, and no text may be parsed as HTML.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src 'self' blob:; media-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const STYLE: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Each file's path, type and text.
const FILES: [(&str, &str, &str); 13] = [
    ("/", "text/html; charset=utf-8", include_str!("../page/index.html")),
    ("/page/icon.svg", "image/svg+xml", include_str!("../page/icon.svg")),
    ("/page/base.css", STYLE, include_str!("../page/base.css")),
    ("/page/views.css", STYLE, include_str!("../page/views.css")),
    ("/page/api.js", SCRIPT, include_str!("../page/api.js")),
    ("/page/chat.js", SCRIPT, include_str!("../page/chat.js")),
    ("/page/dom.js", SCRIPT, include_str!("../page/dom.js")),
    ("/page/main.js", SCRIPT, include_str!("../page/main.js")),
    ("/page/markdown.js", SCRIPT, include_str!("../page/markdown.js")),
    ("/page/meters.js", SCRIPT, include_str!("../page/meters.js")),
    ("/page/pictures.js", SCRIPT, include_str!("../page/pictures.js")),
    ("/page/spans.js", SCRIPT, include_str!("../page/spans.js")),
    ("/page/video.js", SCRIPT, include_str!("../page/video.js")),
];

pub fn routes() -> Router {
    FILES.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        let headers = [(CONTENT_TYPE, kind), (CONTENT_SECURITY_POLICY, POLICY), (REFERRER_POLICY, "no-referrer")];
        router.route(path, get(move || async move { (headers, text) }))
    })
}
