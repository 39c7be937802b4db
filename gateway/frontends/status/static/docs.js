// Starts Swagger UI, with the tab's key where one is needed.

import { asUtf8, ask, errorOf, isRefusal, key, urlOf } from "./api.js";
import { byId } from "./dom.js";

async function start() {
  const reply = await ask("openapi.json");
  byId("key-form").hidden = reply.ok;
  if (!reply.ok) {
    byId("key-error").textContent = key.get() ? await errorOf(reply) : "";
    if (isRefusal(reply)) key.forget();
    byId("key").focus();
    return;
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
  start();
});
start();
