//! The OpenAPI description of `/api/v1/`, which is made from the screens' own types.

use schemars::{JsonSchema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Map, Value, json};

use super::{
    actions::ActionRequest,
    screens::{API_ROOT, Catalogue, Screen, list_screens},
};

struct Description {
    schemas: SchemaGenerator,
    paths: Map<String, Value>,
}

fn content(schema: Value) -> Value {
    json!({"application/json": {"schema": schema}})
}

/// The schema of a screen's parameters, with nothing left as a reference.
fn schema_of_parameters<S: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
    settings.into_generator().into_root_schema_for::<S>().to_value()
}

impl Catalogue for Description {
    fn with<S: Screen>(mut self) -> Self {
        // OpenAPI has no parameter that spans segments. Its slashes arrive escaped, which the route takes too.
        let path = S::API_PATH.replace("{*", "{");
        let own = schema_of_parameters::<S>();
        let parameter = |(name, schema): (&String, &Value)| {
            json!({
                "name": name, "in": if path.contains(&format!("{{{name}}}")) { "path" } else { "query" },
                "required": own["required"].as_array().is_some_and(|all| all.contains(&json!(name))),
                "description": schema["description"].as_str().unwrap_or_default(), "schema": schema,
            })
        };
        let error =
            json!({"type": "object", "required": ["error"], "properties": {"error": {"type": "string"}}});
        let operation = json!({
            "description": own["description"],
            "parameters": Vec::from_iter(own["properties"].as_object().into_iter().flatten().map(parameter)),
            "responses": {
                "200": {"description": "The screen's data.", "content": content(self.schemas.subschema_for::<S::Page>().to_value())},
                "304": {"description": "The data is still that of the ETag in If-None-Match."},
                "default": {"description": "A refusal, with its cause.", "content": content(error)},
            },
        });
        self.paths.insert(format!("{API_ROOT}{path}"), json!({"get": operation}));
        self
    }
}

pub fn describe() -> Value {
    let settings = SchemaSettings::draft2020_12().for_serialize();
    let schemas =
        settings.with(|settings| settings.definitions_path = "/components/schemas".into()).into_generator();
    let Description { mut schemas, mut paths } = list_screens(Description { schemas, paths: Map::new() });
    if let Some(action) = paths.get_mut(&format!("{API_ROOT}{}", ActionRequest::API_PATH)) {
        action["post"] = action["get"].clone();
        action["post"]["description"] =
            json!("Performs the action. It needs the `basis` that a GET has returned.");
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "spokesync console", "version": env!("CARGO_PKG_VERSION")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": schemas.take_definitions(true),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer", "description": "A token for the hub's API server."}},
        },
    })
}
