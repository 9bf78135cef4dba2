// Answers with every word that it has been asked, once a timer has fired.
const words = [];
require("http")
  .createServer((request, response) => {
    words.push(request.url.slice(1));
    setTimeout(() => response.end(JSON.stringify(words)), 10);
  })
  .listen(8002, "127.0.0.1");
