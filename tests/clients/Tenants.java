import java.sql.*;
import java.util.concurrent.atomic.AtomicInteger;
import org.postgresql.PGConnection;

/** pgjdbc with a schema per tenant. Prints the rows read, the wrong ones, and the notifications heard. */
public class Tenants {
    static final AtomicInteger rows = new AtomicInteger(), wrong = new AtomicInteger(), heard = new AtomicInteger();

    public static void main(String[] arguments) throws Exception {
        Thread[] threads = new Thread[8];
        for (int n = 0; n < threads.length; n++) {
            int tenant = n;
            Connection connection = DriverManager.getConnection(arguments[0], "postgres", arguments[1]);
            threads[n] = new Thread(() -> serve(connection, tenant));
            threads[n].start();
        }
        for (Thread thread : threads) thread.join();
        System.out.println(rows + " " + wrong + " " + heard);
        System.in.read();
    }

    static void serve(Connection connection, int tenant) {
        try {
            int isolation = tenant % 2 == 0 ? Connection.TRANSACTION_REPEATABLE_READ : Connection.TRANSACTION_READ_COMMITTED;
            connection.setSchema("t" + tenant);
            connection.setClientInfo("ApplicationName", "app" + tenant);
            connection.setTransactionIsolation(isolation);
            connection.createStatement().execute("listen c" + tenant);
            connection.setAutoCommit(false);
            PreparedStatement select = connection.prepareStatement(
                "select tenant, current_setting('application_name') from item where id > ?");
            select.setFetchSize(2);
            for (int turn = 0; turn < 20; turn++) {
                select.setInt(1, 0);
                for (ResultSet found = select.executeQuery(); found.next(); rows.incrementAndGet()) {
                    if (found.getInt(1) != tenant || !found.getString(2).equals("app" + tenant)) wrong.incrementAndGet();
                }
                if (connection.getTransactionIsolation() != isolation) wrong.incrementAndGet();
                connection.commit();
                if (!connection.isValid(10)) wrong.incrementAndGet();
            }
            connection.createStatement().execute("notify c" + tenant);
            connection.commit();
            heard.addAndGet(connection.unwrap(PGConnection.class).getNotifications(20_000).length);
        } catch (SQLException error) {
            throw new RuntimeException(error);
        }
    }
}
