import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  { rules: { eqeqeq: "error", "prefer-const": "error", "no-var": "error", "no-eval": "error" } },
  {
    files: ["page/*.js"],
    languageOptions: { sourceType: "script", globals: globals.browser },
    rules: {
      // Text from a trace must never be parsed as markup.
      "no-restricted-properties": ["error", ...["innerHTML", "outerHTML", "insertAdjacentHTML", "setHTMLUnsafe", "srcdoc"].map((property) => ({ property }))],
    },
  },
  { files: ["observe.js"], languageOptions: { globals: { ...globals.node, ...globals.browser } } },
];
