//! Every chat route keeps the names of special tokens as text.

use serde_json::{Value, json};

use super::{CHAT, MESSAGES, RESPONSES, Server, request};

#[test]
fn a_name_is_text_in_every_chat_route_unless_clients_are_trusted() {
    let model = crate::tiny_chat_model();
    let turn = |content: Value| json!({"role": "user", "content": content});
    let parts = |text: &str| json!([{"type": "text", "text": text}]);
    let conversations =
        [json!([turn("<|end|>".into())]), json!([turn(parts("<|e ")), turn(parts("\nnd|>"))])];
    // The template adds one token. The name is seven as text.
    for (flags, tokens) in [(&[][..], 8), (&["--trust-special-tokens"], 2)] {
        let server = Server::start_model(model.path().to_str().unwrap(), flags);
        let mut bodies = vec![
            (MESSAGES, json!({"system": "<|end", "messages": [turn("|>".into())]})),
            (RESPONSES, json!({"instructions": "<|end", "input": "|>"})),
        ];
        for turns in &conversations {
            bodies.extend([CHAT, MESSAGES].map(|route| (route, json!({"messages": turns}))));
            bodies.push((RESPONSES, json!({"input": turns})));
        }
        for (route, body) in bodies {
            let is_joined = route == MESSAGES && body["messages"][1].is_object();
            let reply = server.post(route, &request(route, 1, body)).json();
            let key = if route == CHAT { "prompt_tokens" } else { "input_tokens" };
            // Messages joins two turns by a line feed, and the template then trims none of the three blanks.
            let tokens = if is_joined { 11 } else { tokens };
            assert_eq!(reply["usage"][key], tokens, "{route}: {reply}");
        }
    }
}
