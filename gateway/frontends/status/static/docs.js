// Starts Swagger UI, with the tab's key where one is needed.

import { asUtf8, ask, errorOf, isRefusal, key, signOut, urlOf } from "./api.js";
import { keepDrafts } from "./docs-drafts.js";
import { emptiesForm, withModelsInputs } from "./docs-form.js";
import { byId } from "./dom.js";
import { drafts } from "./drafts.js";

const TIMEOUT_MS = 4000;

// Swagger UI's Authorize and Logout act on the tab's one key.
const wrapActions = {
  authorize: (original) => (given) => {
    if (given.bearer?.value) key.set(given.bearer.value);
    return original(given.bearer?.value ? { ...given, bearer: { ...given.bearer, value: key.get() } } : given);
  },
  logout: (original) => (names) => {
    if (!names.includes("bearer")) return original(names);
    if (!signOut()) return;
    original(names);
    location.reload();
  },
};

async function start() {
  const reply = await ask("openapi.json");
  byId("key-form").hidden = reply.ok;
  if (!reply.ok) {
    byId("key-error").textContent = key.get() ? await errorOf(reply) : "";
    if (isRefusal(reply)) key.forget();
    byId("key").focus();
    return;
  }
  // A draft that was filed under no tenant would be shown to the next one.
  const status = await ask("status", { signal: AbortSignal.timeout(TIMEOUT_MS) }).then((found) => found.json()).catch(() => null);
  if (status?.gateway_version) {
    drafts.belongTo(status.tenant);
    keepDrafts(byId("swagger-ui"));
  }
  const { parameters, oauth } = JSON.parse(byId("swagger-ui").dataset.options);
  const ui = SwaggerUIBundle({
    spec: { servers: [{ url: urlOf("").replace(/\/$/, "") }], ...(await reply.json()) },
    dom_id: "#swagger-ui",
    deepLinking: true,
    showExtensions: true,
    showCommonExtensions: true,
    oauth2RedirectUrl: urlOf("docs/oauth2-redirect"),
    requestInterceptor(request) {
      request.headers.Authorization &&= asUtf8(request.headers.Authorization);
      return request;
    },
    showMutatedRequest: false, // so that its curl command has the key as it was typed
    ...parameters,
    plugins: [() => ({ statePlugins: { auth: { wrapActions }, oas3: emptiesForm }, wrapComponents: { RequestBody: withModelsInputs } })],
  });
  if (oauth) ui.initOAuth(oauth);
  if (key.get()) {
    const schema = { type: "http", scheme: "bearer" };
    ui.authActions.authorize({ bearer: { name: "bearer", schema, value: key.get() } });
  }
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  key.set(byId("key").value);
  byId("key").value = "";
  start();
});
start();
