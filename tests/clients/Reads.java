import java.sql.DriverManager;
import java.util.ArrayList;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;

/** pgjdbc clients that read until the input ends. Prints the number of wrong rows. */
public class Reads {
    static volatile boolean going = true;

    static int read(String url, int number) throws Exception {
        int wrong = 0;
        try (var connection = DriverManager.getConnection(url)) {
            for (int turn = 0; going; turn++) {
                try (var statement = connection.prepareStatement("select ?::text")) {
                    statement.setString(1, number + "/" + turn);
                    var rows = statement.executeQuery();
                    wrong += rows.next() && rows.getString(1).equals(number + "/" + turn) ? 0 : 1;
                }
            }
        }
        return wrong;
    }

    public static void main(String[] arguments) throws Exception {
        var threads = Executors.newCachedThreadPool();
        var jobs = new ArrayList<Future<Integer>>();
        for (int each = 0; each < 8; each++) {
            int number = each;
            jobs.add(threads.submit(() -> read(arguments[0], number)));
        }
        System.in.read();
        going = false;
        threads.shutdown();
        int wrong = 0;
        for (var job : jobs) {
            wrong += job.get();
        }
        System.out.println(wrong);
    }
}
