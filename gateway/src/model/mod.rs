//! Requests to a model. The guest's credentials come off, the body is checked, the user's key goes on, and the reply
//! is metered and masked on its way back.

mod check;
mod ledger;
mod meter;
mod prices;
mod relay;
mod rewrite;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::Scheme;
use hyper::{Method, Request, Response, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Semaphore;

pub use self::check::Tools;
use self::ledger::Ledger;
use self::meter::Meter;
pub use self::prices::Prices;
use crate::{Body, BoxError, Refusal, Rule, Secret, mask, whole_body};

/// Requests are read whole to be checked. This many may be in memory at a time.
const MAX_HELD_BODIES: usize = 8;

/// Routes that speak one format, and the credential that is lent for them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Model {
    /// The only requests that get the credential.
    pub routes: Vec<Rule>,
    /// The user's own base URL names the host, so it may have a private address.
    pub endpoint_named_by_user: bool,
    /// That URL begins with `http:`. Otherwise the credential travels only over TLS.
    pub plain_http: bool,
    pub format: Format,
    /// The query parameters that pass. Providers also take keys there.
    pub query: Vec<String>,
    /// Without one, the agent has signed in inside the guest, and its own credential passes.
    pub credential: Option<Credential>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Credential {
    pub header: String,
    /// What precedes the secret in the header, such as `Bearer `.
    pub prefix: String,
    pub secret: Secret,
    /// Headers that choose among the accounts which the secret opens.
    pub account: Vec<(String, String)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    Anthropic,
    OpenaiResponses,
    OpenaiChat,
    Gemini,
    /// AWS's JSON protocol, with the operation in a header. Its replies count no tokens.
    Kiro,
    /// Requests that run no model, such as for a list of models or an organisation's settings.
    Account,
    /// Any other JSON. It is neither checked nor metered.
    Other,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    /// One for each request that cost something. No token is in two counts.
    Usage {
        model: String,
        input_tokens: u64,
        output_tokens: u64,
        cache_read_tokens: u64,
        cache_write_tokens: u64,
        dollars: f64,
    },
    /// Sent once.
    BudgetSpent,
    /// A subscription has no more until this time, in seconds since 1970.
    UsageLimit { resets_at: u64 },
}

impl Model {
    /// Whether all that these routes can cost is counted.
    pub fn is_metered(&self) -> bool {
        !matches!(self.format, Format::Kiro | Format::Other)
    }

    /// Agents show the message of a 400 in their provider's format and then stop. Other statuses make them retry.
    pub(crate) fn refusal(&self, message: &str) -> Response<Body> {
        let kind = "invalid_request_error";
        let body = match self.format {
            Format::Anthropic => json!({"type": "error", "error": {"type": kind, "message": message}}),
            Format::OpenaiResponses | Format::OpenaiChat | Format::Account | Format::Other => {
                json!({"error": {"type": kind, "message": message, "param": null, "code": null}})
            }
            Format::Gemini => json!({"error": {"code": 400, "status": "INVALID_ARGUMENT", "message": message}}),
            Format::Kiro => json!({"__type": "ValidationException", "message": message}),
        };
        own_reply(StatusCode::BAD_REQUEST, body.to_string())
    }
}

/// Where all of one gateway's requests to models pass.
pub(crate) struct Desk {
    tools: Tools,
    ledger: Arc<Ledger>,
    held_bodies: Arc<Semaphore>,
}

impl Desk {
    /// `budget` is the dollars that are left.
    pub fn new(
        budget: Option<f64>,
        prices: Prices,
        tools: Tools,
        notify: impl Fn(Notice) + Send + Sync + 'static,
    ) -> Self {
        let ledger = Arc::new(Ledger::new(budget, prices, Box::new(notify)));
        Self { tools, ledger, held_bodies: Arc::new(Semaphore::new(MAX_HELD_BODIES)) }
    }

    /// Serves a request on one of the model's routes, whose URI is absolute. An error may be a [`Refusal`].
    ///
    /// What `send` gives must be able to outlive this call, since a guest that hangs up still has to pay.
    pub async fn exchange<Sending>(
        &self,
        model: &Model,
        mut head: Parts,
        body: Body,
        send: impl FnOnce(Request<Body>) -> Sending,
    ) -> Result<Response<Body>, BoxError>
    where
        Sending: Future<Output = Result<Response<Body>, BoxError>> + Send + 'static,
    {
        if head.uri.scheme() != Some(&Scheme::HTTPS) && !model.plain_http {
            return Err(Refusal::new("the model is reached only over HTTPS").into());
        }
        // A WebSocket would pass unchecked. On this status, clients go on at once with plain requests.
        if model.format == Format::OpenaiResponses && head.method == Method::GET {
            return Ok(own_reply(StatusCode::UPGRADE_REQUIRED, "{}".into()));
        }
        let bytes = rewrite::read_body(&head, body, self.held_bodies.clone().acquire_owned().await?).await?;
        let order = check::request(model.format, &head, &bytes, &self.tools)?;
        if self.ledger.has_budget() && !model.is_metered() {
            return Err(Refusal::new("what it costs cannot be counted against the budget").into());
        }
        rewrite::head(model, &mut head, !bytes.is_empty())?;
        let reply = match order {
            Some(order) => {
                let meter = Meter::new(model.format, self.ledger.admit(order).await?);
                relay::metered(meter, Request::from_parts(head, whole_body(bytes)), send).await?
            }
            None => send(Request::from_parts(head, whole_body(bytes))).await?,
        };
        match &model.credential {
            Some(credential) => mask::reply(reply, &credential.secret),
            None => Ok(reply),
        }
    }
}

fn own_reply(status: StatusCode, json: String) -> Response<Body> {
    let mut reply = Response::new(whole_body(json));
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    reply
}
