import com.sun.net.httpserver.HttpServer;
import java.net.InetSocketAddress;
import java.util.ArrayList;

/** Answers with every word that it has been asked, after a collection of garbage. */
public class Server {
    public static void main(String[] arguments) throws Exception {
        var words = new ArrayList<String>();
        var server = HttpServer.create(new InetSocketAddress("127.0.0.1", 8003), 0);
        server.createContext("/", exchange -> {
            words.add('"' + exchange.getRequestURI().getPath().substring(1) + '"');
            System.gc();
            exchange.sendResponseHeaders(200, 0);
            exchange.getResponseBody().write(words.toString().getBytes());
            exchange.close();
        });
        server.start();
    }
}
