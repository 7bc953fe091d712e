// Renders the OpenAPI document, and submits the example form to POST /predict.
import { $, createElement } from "../dom.js";

const openapi = await (await fetch("/openapi.json")).json();

function createTable(title, rows) {
  if (!rows.length) return [];
  const createRow = (cells) => createElement("tr", {}, ...cells.map((cell) => createElement("td", {}, cell ?? "")));
  return [createElement("h2", {}, title), createElement("table", {}, ...rows.map(createRow))];
}

function formatType(schema) {
  return schema.anyOf ? schema.anyOf.map(formatType).join(" or ") : schema.type;
}

const resolveSchema = (schema) => openapi.components.schemas[schema?.$ref?.split("/").at(-1)];

// One table for `schema`, and one for each list of objects in it.
function createSchemaTables(title, schema) {
  const fields = Object.entries(resolveSchema(schema)?.properties ?? {});
  return [
    ...createTable(title, fields.map(([name, field]) => [name, formatType(field), field.description])),
    ...fields.flatMap(([name, field]) => createSchemaTables(`Fields of ${name}`, field.items)),
  ];
}

function createSection(path, method, { description, parameters = [], responses }) {
  return createElement(
    "section",
    { className: "card" },
    createElement("h1", {}, `${method.toUpperCase()} ${path}`),
    createElement("p", {}, description),
    ...createTable("Query parameters", parameters.map((parameter) => [parameter.name, parameter.description])),
    ...createSchemaTables("Response fields", responses[200].content["application/json"].schema),
    ...createTable("Status", Object.entries(responses).map(([status, response]) => [status, response.description])),
  );
}

$("#version").textContent = openapi.info.version;
$("#description").textContent = openapi.info.description;
$("#example").textContent = `curl -F file=@lesion.jpg ${location.origin}/predict`;
for (const [path, operations] of Object.entries(openapi.paths).reverse()) {
  for (const [method, operation] of Object.entries(operations)) $("main").append(createSection(path, method, operation));
}

$("form").onsubmit = async (event) => {
  event.preventDefault();
  $("#response").hidden = false;
  try {
    const response = await fetch("/predict", { method: "POST", body: new FormData(event.target) });
    $("#response").textContent = JSON.stringify(await response.json(), null, 2);
  } catch {
    $("#response").textContent = "The server did not respond.";
  }
};
