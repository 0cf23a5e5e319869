import java.io.*;
import java.sql.*;

/** For each line of input, a JDBC URL and a query with a tab between, prints the value or why it was refused. */
public class Logins {
    public static void main(String[] arguments) throws Exception {
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            String[] request = line.split("\t");
            try (Connection connection = DriverManager.getConnection(request[0])) {
                ResultSet found = connection.createStatement().executeQuery(request[1]);
                found.next();
                System.out.println(found.getString(1));
            } catch (SQLException error) {
                System.out.println("refused: " + error.getMessage().replace('\n', ' '));
            }
        }
    }
}
